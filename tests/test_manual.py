"""The examples of docs/tool.md run as they are written, and the manual's links hold."""

import re

import pytest

from support.project import ROOT
from support.tool import CONTAINER, tool

MANUAL = (ROOT / "docs" / "tool.md").read_text()
# A server under the library, with a client that keeps it busy.
STAGE = """ip link set lo up; mkfifo ready; exec 3<>ready
    rsrs run redis-server --port 6380 --save '' --pidfile $PWD/pid >&3 &
    grep -q 'Ready to accept' <&3
    pid=$(cat pid)
    rsrs run redis-benchmark -p 6380 -c 1 -t get -l -q >/dev/null &
    until rsrs stat $pid | grep -q ' shm '; do :; done
"""


@pytest.mark.root
@pytest.mark.redis
@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("advise", ["Port 6380, as client: would be accelerated"]),
        ("stat", ["redis-server", "Count", "rsrs_process_sent_bytes_total{"]),
        ("off and on", [": off, 1 of 1 connection moved to TCP", "switched-off", ": on, "]),
        ("doctor for a process", ["1 connection on shm", "0 problems"]),
    ],
)
def test_example(host, heading, expected):
    example = re.search(r"```sh\n(.*?)```", MANUAL.split(f"## {heading}\n")[1], re.DOTALL)[1]
    env = {"PATH": f"{tool(host).parent}:/usr/sbin:/usr/bin:/sbin:/bin"}
    output = host.run([*CONTAINER, "bash", "-ec", STAGE + example], env)
    assert all(text in output for text in expected), output


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
