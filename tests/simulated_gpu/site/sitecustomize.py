"""Python imports this as it starts, so stages and ranks get the simulated GPU too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests import simulated_gpu

simulated_gpu.install()
