"""One pass over a beamline's folder: find the data sets, do each once, keep the overview."""
