"""Has Python keep its bytecode, or each of the tests' many processes would compile it all again."""

import os
import sys

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
