"""Small frames in each format, written without the code under test."""

import struct

import numpy as np
from numpy.testing import assert_allclose

SHAPE = (6, 8)
PILATUS_HEADER = {
    "Pixel_size": "172e-6 m x 172e-6 m",
    "Count_cutoff": "1000000 counts",
    "Wavelength": "0.97950 A",
    "Detector_distance": "0.20000 m",
    "Beam_xy": "(3.25, 2.50) pixels",
    "Detector_2theta": "0.0000 deg.",
    "Polarization": "0.950",
}
ADSC_HEADER = {
    "TYPE": "unsigned_short",
    "BYTE_ORDER": "little_endian",
    "PIXEL_SIZE": "0.1",
    "DISTANCE": "150.0",
    "WAVELENGTH": "1.1",
    "BEAM_CENTER_X": "0.2",
    "BEAM_CENTER_Y": "0.5",
}


def pixels(seed=0, shape=SHAPE):
    """With a gap, a bad pixel, and steps that need one, two and four bytes."""
    frame = np.random.default_rng(seed).integers(0, 300, shape).astype(np.int32)
    frame[:, 4], frame[1, 1], frame[2, 2] = -1, -2, 900_000
    return frame


def write_cbf(path, frame, cif="", **changes):
    packed = b""
    for step in np.diff(frame.ravel(), prepend=0).tolist():
        if abs(step) < 2**7:
            packed += struct.pack("<b", step)
        elif abs(step) < 2**15:
            packed += b"\x80" + struct.pack("<h", step)
        else:
            packed += b"\x80\x00\x80" + struct.pack("<i", step)
    header = [f"# {key} {value}" for key, value in (PILATUS_HEADER | changes).items() if value]
    lines = [
        *("###CBF: VERSION 1.5", "data_frame", "_array_data.header_contents", ";", *header, ";"),
        *(cif, "_array_data.data", ";", "--CIF-BINARY-FORMAT-SECTION--"),
        "Content-Type: application/octet-stream;",
        '     conversions="x-CBF_BYTE_OFFSET"',
        "Content-Transfer-Encoding: BINARY",
        f"X-Binary-Size: {len(packed)}",
        'X-Binary-Element-Type: "signed 32-bit integer"',
        f"X-Binary-Number-of-Elements: {frame.size}",
        f"X-Binary-Size-Fastest-Dimension: {frame.shape[1]}",
        f"X-Binary-Size-Second-Dimension: {frame.shape[0]}",
        *("", ""),
    ]
    path.write_bytes("\r\n".join(lines).encode() + b"\x0c\x1a\x04\xd5" + packed)
    return path


def write_smv(path, frame, **changes):
    keywords = {"SIZE1": frame.shape[1], "SIZE2": frame.shape[0]} | ADSC_HEADER | changes
    text = "".join(f"{key}={value};\n" for key, value in keywords.items() if value)
    order = ">" if keywords["BYTE_ORDER"] == "big_endian" else "<"
    header = f"{{\nHEADER_BYTES= 1024;\n{text}}}\f".ljust(1024)
    path.write_bytes(header.encode() + frame.astype(f"{order}u2").tobytes())
    return path


def write_sweep(folder, count=5):
    folder.mkdir(exist_ok=True)
    for index in range(count):
        write_cbf(folder / f"x_{index + 1:04}.cbf", pixels(index))
    return folder


def assert_same_detector(found, expected):
    for name, value in vars(expected).items():
        assert_allclose(getattr(found, name), value, rtol=0, atol=1e-9, err_msg=name)
