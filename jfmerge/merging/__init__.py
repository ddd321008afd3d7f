"""From scaled fulls to merged intensities: error model, outliers, merge and statistics."""
