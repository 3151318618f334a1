"""CPython's own tests give the same results under the library as on the bare kernel."""

import os
import shutil
from xml.etree import ElementTree

import pytest

# Each module, and the patterns of the tests that CI runs. With --full, or no patterns, all run.
SHARE = {
    "test_socket": ["*TCP*", "*Sendfile*", "*FileObject*", "*NetworkConnection*", "*Inheritance*"],
    "test_selectors": ["test_select", "test_select_read_write", "test_modify", "test_unregister*"],
    "test_epoll": [],
    "test_asyncio": ["*test_streams*", "*test_sock_lowlevel*", "*test_sendfile*", "*test_server.*"],
    "test_httplib": [],
}
# These have few sockets, and show whether the library disturbs signals, processes and threads.
BYSTANDERS = {
    "test_signal": ["*Wakeup*", "*PosixTests*", "*Siginterrupt*", "*RaiseSignal*", "*Itimer*"],
    "test_subprocess": ["*.POSIXProcessTestCase.*"],
    "test_os": [],
    "test_posix": [],
    "test_threading": ["*fork*", "*.ThreadTests.*"],
    "test_faulthandler": ["*sig*", "*register*", "*stack_overflow*"],
    "test_multiprocessing_fork": ["*Connection*", "*Listener*", "*RemoteManager*", "*TestWait*"],
}
TIME_LIMIT = 1500


def start(host, name, module, patterns, env):
    """In a network namespace of its own, which holds nothing but loopback."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolate = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    options = ["-i", "*VSOCK*", "-i", "*UDPLITE*", "--junit-xml", host.folder / f"{name}.xml"]
    matches = [word for pattern in patterns for word in ("-m", pattern)]
    # Without a TCP socket the library would leave the handlers alone.
    main = "import runpy, socket; socket.socket().close(); runpy.run_module('test')"
    return host.start([*isolate, "/usr/bin/python3", "-c", main, *options, *matches, module], env)


def outcomes(host, name, process):
    process.wait(TIME_LIMIT)
    report = host.folder / f"{name}.xml"
    assert report.exists(), process.describe()
    return {
        case.get("name"): [part.tag for part in case if not part.tag.startswith("system-")]
        for case in ElementTree.parse(report).iter("testcase")
    }


@pytest.mark.parametrize("module", SHARE | BYSTANDERS)
def test_same_results_as_on_the_kernel(host, module, full):
    # Some children change their user, and the checkout may be closed to others.
    library = {"LD_PRELOAD": shutil.copy(host.library, host.folder)}
    envs = {
        "kernel": {},
        "default": host.preload(**library).env,
        "eager": host.preload(**library, RSRS_PROMOTE_AFTER=0).env,
    }
    if module in BYSTANDERS:
        # Some of them count descriptors, and the log would take one.
        envs = {"kernel": {}, "eager": library | {"RSRS_PROMOTE_AFTER": 0}}
    patterns = [] if full else (SHARE | BYSTANDERS)[module]
    # They mostly sleep, so they run side by side.
    runs = {name: start(host, name, module, patterns, env) for name, env in envs.items()}
    expected = outcomes(host, "kernel", runs.pop("kernel"))
    passed = [name for name, faults in expected.items() if not faults]
    assert len(passed) > len(expected) / 2, "the suite does not work on this kernel"
    for name, process in runs.items():
        assert outcomes(host, name, process) == expected, f"{name}: {process.describe()}"
        assert "cannot be preloaded" not in process.output
