"""Where the client keeps what must outlast a run."""

import os
from pathlib import Path


def state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "tollhouse")
