import signal
import time
from pathlib import Path

import pytest

from tests.support.components import SPIN, component, wasm_entry
from tests.support.manager import children_of, encode_request, eventually, is_running


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_spinning_guest_does_not_outlive_the_manager(deploy, tmp_path, how):
    endless = {"max_fuel": 2**53 - 1, "max_seconds": 100}
    app = wasm_entry(tmp_path, component({"spin": SPIN}), "runaway", **endless)
    manager = deploy(apps=[app], limits={"drain_seconds": 0.1})

    def spinning():
        """A runner that waits for work is asleep."""
        states = set()
        runners = children_of(manager.process.pid)
        for _ in range(20):
            time.sleep(0.05)
            states |= {Path(f"/proc/{pid}/stat").read_text().split(") ")[1][0] for pid in runners}
        return states == {"R"} and runners

    with manager.connect() as sock:
        sock.sendall(encode_request("POST", "/rpc/runaway/spin"))
        runners = eventually(spinning)
        manager.stop(how)
    eventually(lambda: not any(map(is_running, runners)), 20)
