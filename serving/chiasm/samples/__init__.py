"""A sample photo, for the first question and for benchmarks.

rocket.jpg shows the Falcon 9 that carried DSCOVR, on its pad at Cape Canaveral. SpaceX took it and
released it into the public domain. This copy is from scikit-image's sample data.
"""

from pathlib import Path

PHOTO = Path(__file__).with_name("rocket.jpg")
