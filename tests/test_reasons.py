"""Each reason for TCP: its cause gives its code, in `rsrs stat` and in rsrs_socket_info()."""

import re

import pytest

from support.project import ROOT
from support.tool import scene

SOURCE = (ROOT / "crates" / "shared" / "src" / "reason.rs").read_text()
WORDS = {
    code: " ".join(re.findall(r"/// (.*)", comment))
    for comment, code in re.findall(r'((?: */// .*\n)+) *\w+ = "(.*)",', SOURCE)
}

# The scene of tests/programs/scenes.py, and its settings.
CAUSES = {
    "not-busy": ("cold", {}),
    "disabled": ("busy", {"RSRS_TRANSPORTS": "none"}),
    "excluded": ("busy", {"RSRS_EXCEPT": "127.0.0.0/8"}),
    "peer-not-local": ("unaccepted", {}),
    "peer-on-tcp": ("peer_demoted", {}),
    "untrusted-peer": ("unsound_offer", {}),
    "no-resources": ("out_of_descriptors", {}),
    "shared-after-fork": ("forked", {}),
    "unseen-io": ("unseen_write", {}),
    "stdio": ("standard_input", {}),
    "exec": ("inherited", {}),
    "handed-over": ("sent_away", {}),
    "urgent-data": ("urgent", {}),
    "socket-option": ("timestamps", {}),
    "io-uring": ("io_uring", {}),
    "own-descriptors": ("own_descriptors", {}),
    "closing": ("shut_down", {}),
    "corrupt-ring": ("corrupt_ring", {}),
    "upstream-fork": ("unused", {"RSRS_CONNECT": "upstream-fork"}),
    "udp": ("datagram", {}),
}
# The process has no record of these sockets.
CAUSES_WITHOUT_A_RECORD = {
    "seccomp": ("seccomp", {}),
    "not-followed": ("received", {}),
    "no-statistics": ("cold", {"RSRS_STATS": "off"}),
}


def assert_reason(staged, code):
    row = staged.row
    assert (row["path"], row["reason"], row["explanation"]) == ("tcp", code, WORDS[code])


@pytest.mark.parametrize("code", CAUSES)
def test_cause(host, code):
    name, settings = CAUSES[code]
    staged = scene(host, name, **settings)
    assert_reason(staged, code)
    staged.assert_stat_equals_info()


@pytest.mark.parametrize("code", CAUSES_WITHOUT_A_RECORD)
def test_cause_without_a_record(host, code):
    name, settings = CAUSES_WITHOUT_A_RECORD[code]
    staged = scene(host, name, **settings)
    assert_reason(staged, code)
    assert staged.row["tcp_sent"] is None


def test_peer_without_the_library(host):
    port = host.free_port()
    host.serve(["socat", f"TCP-LISTEN:{port},bind={host.address}", "PIPE"], port)
    assert_reason(scene(host, "client_of", port), "no-peer-library")


def test_program_that_preload_config_does_not_name(host):
    host.write("preload_config", "another-program * * *\n")
    assert_reason(scene(host, "busy", RSRS_CONFIG_DIR=host.folder), "preload-config")


def test_file_that_only_the_kernel_can_send(rdma_host, roce):
    assert_reason(scene(rdma_host, "special_file", RSRS_TRANSPORTS="rdma"), "special-file")


def test_every_code_has_a_test():
    """A code is tested in the tables above, or by a test that compares a reason with it."""
    assert len(WORDS) == len(re.findall(r'^ +\w+ = "', SOURCE, re.MULTILINE)) > 20
    files = [*(ROOT / "tests").glob("test_*.py"), *(ROOT / "tests" / "c").rglob("*.c")]
    lines = re.findall(r".*(?:reason|TCP).*", "".join(file.read_text() for file in files))
    compared = {code for code in WORDS if any(f'"{code}"' in line for line in lines)}
    assert set(WORDS) == {*CAUSES, *CAUSES_WITHOUT_A_RECORD, *compared}


def test_every_code_is_in_the_manual_with_its_words_and_advice():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| (.+?) \| (.+) \|$", page, re.MULTILINE)
    assert {code: words for code, words, _ in rows} == WORDS
