import logging

import matplotlib
import pytensor

matplotlib.use("Agg")
logging.getLogger("pymc").setLevel(logging.ERROR)
pytensor.config.cxx = ""  # the oracles run in Python, and need no compiler
