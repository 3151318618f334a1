"""RDMA would bypass IPsec and tunnels, so a connection that uses one stays on TCP.

Both programs run without privileges, and so cannot read the IPsec policies.
"""

import contextlib
from dataclasses import dataclass

import pytest

from support.ends import End
from support.host import wait_until
from support.network import changed
from support.parameters import usually
from support.promotion import RDMA, SUITE, TCP, Echo, Steady

pytestmark = pytest.mark.usefixtures("roce", "guests")

REASON = "ipsec-or-tunnel"  # The reason for TCP.
NOBODY = 65534
COPIES = "/run/unprivileged"  # In each guest.
# An end that sees nothing amiss dials at most 12 times, and earlier tests' links may still be
# closing. A promoted transfer sends more than this within five of its progress lines.
MOST_SET_UP_PACKETS = 24

# Shell for both guests. $me and $you are their numbers: 1 is the server's, and 2 the client's.
PRELUDE = f"""
    esp="proto esp enc cbc(aes) 0x{"11" * 16} auth hmac(sha256) 0x{"22" * 32}"
    ah="proto ah auth hmac(sha256) 0x{"22" * 32}"
    comp="proto comp comp deflate"
    # protect NET FROM TO MODE TRANSFORM SELECTOR [OUTER_NET]: one direction of traffic.
    protect() {{
        outer="src ${{7:-$1}}$2 dst ${{7:-$1}}$3"
        [ $2 = $me ] && direction=out || direction=in
        ip xfrm state add $outer spi 0x100$2 $5 mode $4
        template="$outer $(echo $5 | cut -d' ' -f1,2) mode $4"
        # IPcomp sends small packets as they are, so the receiver must not insist on it.
        [ "$direction $5" = "in $comp" ] ||
            ip xfrm policy add src $1$2 dst $1$3 $6 dir $direction tmpl $template
    }}
    both_ways() {{
        protect $1 1 2 "$2" "$3" "proto tcp" $4
        protect $1 2 1 "$2" "$3" "proto tcp" $4
    }}
    on_port() {{
        protect 192.0.2. 1 2 transport "$esp" "proto tcp sport $1"
        protect 192.0.2. 2 1 transport "$esp" "proto tcp dport $1"
    }}
    outer_address() {{ ip address add 198.51.100.$me/24 dev eth0; }}
    vxlan() {{ ip link add $1 type vxlan id 1 dstport 4789 local 192.0.2.$me remote 192.0.2.$you; }}
    serve_on() {{ ip address add 203.0.113.$me/24 dev $1; ip link set $1 up; }}
"""
UNDO = """ip -force -batch - 2>/dev/null <<END || true
    xfrm policy flush
    xfrm state flush
    rule del pref 100
    route del 192.0.2.$you
    route del 2001:db8::$you
    address del 198.51.100.$me/24 dev eth0
    address del 2001:db8::1$me/64 dev eth0
    link del upper
    link del lower
END"""
IPV4, IPV6, OTHER = "192.0.2.1", "2001:db8::1", "203.0.113.1"

# The server's address, and the set-up of both guests.
PROTECTED = {
    "esp-transport": (IPV4, 'both_ways 192.0.2. transport "$esp"'),
    "esp-tunnel": (IPV4, 'both_ways 192.0.2. tunnel "$esp"'),
    "esp-ipv6": (IPV6, 'both_ways 2001:db8:: transport "$esp"'),
    "esp-on-this-port": (IPV4, "on_port $port"),
    # The outer packets have room for the headers, so the socket's MTU is the route's.
    "esp-tunnel-under-a-small-route-mtu": (
        IPV4,
        """outer_address; ip route add 192.0.2.$you dev eth0 mtu 1400
        both_ways 192.0.2. tunnel "$esp" 198.51.100.""",
    ),
    "ah": (IPV4, 'both_ways 192.0.2. transport "$ah"'),
    "ipcomp": (IPV4, 'both_ways 192.0.2. transport "$comp"'),
    "ipip-by-user-and-protocol": (
        IPV4,
        f"""ip link add upper up type ipip local 192.0.2.$me remote 192.0.2.$you
        ip route add 192.0.2.$you dev upper table 100
        ip rule add pref 100 ipproto tcp uidrange {NOBODY}-{NOBODY} lookup 100""",
    ),
    "vxlan-under-a-bridge": (
        OTHER,
        """vxlan lower; ip link add upper type bridge
        ip link set lower master upper up; serve_on upper""",
    ),
    "encap-route": (
        IPV6,
        """ip address add 2001:db8::1$me/64 dev eth0 nodad preferred_lft 0
        for device in all eth0; do echo 1 >/proc/sys/net/ipv6/conf/$device/seg6_enabled; done
        ip route add 2001:db8::$you encap seg6 mode encap segs 2001:db8::1$you dev eth0""",
    ),
}
PLAIN = {
    "ethernet": (IPV4, ":"),
    "small-route-mtu": (IPV4, "ip route add 192.0.2.$you dev eth0 mtu 4500"),
    "ipv6-small-route-mtu": (IPV6, "ip route add 2001:db8::$you dev eth0 mtu 4500"),
    "vlan": (OTHER, "ip link add upper link eth0 type vlan id 7; serve_on upper"),
    "esp-on-another-port": (IPV4, "on_port 1"),
}


@dataclass(frozen=True)
class Unprivileged(End):
    """Runs a copy of the suite, since the original may be in a folder that only root can enter."""

    @classmethod
    def on(cls, host):
        # Small writes, since an emulated guest is slow to encrypt.
        preload = host.preload(RSRS_PROMOTE_AFTER=4, TEST_PIECE=1000)
        copy = f"[ -e {COPIES} ] || install -Dt {COPIES} {host.library} {SUITE.binary}"
        host.run(["sh", "-ec", f"{copy}; chmod a+rx {host.folder}"])
        preload.env["LD_PRELOAD"] = f"{COPIES}/{host.library.name}"
        return cls(host, preload)

    def start(self, command):
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return super().start([*user, f"{COPIES}/{SUITE.name}", *command[1:]])


@pytest.fixture
def ends(rdma_host, rdma_peer):
    return Unprivileged.on(rdma_host), Unprivileged.on(rdma_peer)


@contextlib.contextmanager
def configured(ends, script, port=0):
    with contextlib.ExitStack() as stack:
        for number, end in enumerate(ends, 1):
            names = f"me={number} you={3 - number} port={port}\n"
            # The undoing comes first on the stack, so that it also follows a set-up that fails.
            stack.callback(end.host.run, ["sh", "-c", names + UNDO])
            end.host.run(["sh", "-ec", names + PRELUDE + script])
        yield


def wait_for_refusal(end):
    wait_until(lambda: REASON in end.log().reasons, f"the reason {REASON}")


@contextlib.contextmanager
def nothing_on_rdma(ends):
    before = [end.host.rdma_packets_sent() for end in ends]
    yield
    for end, earlier in zip(ends, before, strict=True):
        assert end.host.rdma_packets_sent() - earlier <= MOST_SET_UP_PACKETS


def go_on_for_a_while(client):
    for _ in range(5):
        client.wait_for(TCP)


def assert_stays_on_tcp(ends, address, script, refusing):
    port = ends[0].host.free_port()
    with configured(ends, script, port), nothing_on_rdma(ends):
        server = Echo(ends[0], address=address, port=port)
        client = Steady(ends[1], server)
        for end in refusing:
            wait_for_refusal(end)
        go_on_for_a_while(client)
        client.finish()
        server.process.finish()
    for end in ends:
        end.log().assert_only_tcp()


@pytest.mark.parametrize("name", usually(PLAIN, "ethernet", "small-route-mtu", "vlan"))
def test_plain_connection_is_promoted(ends, name):
    address, script = PLAIN[name]
    with configured(ends, script), ends[1].host.sending_rdma(packets=MOST_SET_UP_PACKETS + 1):
        server = Echo(ends[0], address=address)
        client = Steady(ends[1], server)
        for _ in range(5):
            client.wait_for(RDMA)
        client.finish()
        server.process.finish()


def test_bond_passes_the_check(ends):
    """Soft-RoCE cannot serve this bond, so the sign of a pass is that the server dials in vain."""
    script = """ip link add lower link eth0 type vlan id 7; ip link add upper type bond
        ip link set lower master upper; serve_on upper"""
    with configured(ends, script):
        client = Steady(ends[1], Echo(ends[0], address=OTHER))
        wait_until(lambda: "rdma-unreachable" in ends[0].log().reasons, "a dial")
        client.finish()
    assert not any(REASON in end.log().reasons for end in ends)


@pytest.mark.parametrize(
    "name",
    usually(
        PROTECTED,
        "esp-transport",
        "esp-tunnel-under-a-small-route-mtu",
        "ipcomp",
        "vxlan-under-a-bridge",
        "encap-route",
    ),
)
def test_protected_connection_stays_on_tcp(ends, name):
    assert_stays_on_tcp(ends, *PROTECTED[name], refusing=ends)


@pytest.mark.parametrize("sender", [1, 2], ids=["server", "client"])
def test_one_protected_direction_is_enough(ends, sender):
    script = f'protect 192.0.2. {sender} {3 - sender} transport "$esp" "proto tcp"'
    assert_stays_on_tcp(ends, IPV4, script, refusing=[ends[sender - 1]])


def test_policy_that_comes_later_prevents_the_next_link(ends):
    server = Echo(ends[0])
    client = Steady(ends[1], server)
    client.wait_for(RDMA)
    with configured(ends, PROTECTED["esp-transport"][1]):
        client.fork()
        client.wait_for(TCP, REASON)
        wait_for_refusal(ends[0])
        with nothing_on_rdma(ends):
            go_on_for_a_while(client)
    client.wait_for(RDMA)
    client.finish()


def test_connection_stays_on_tcp_if_the_check_cannot_be_made(ends):
    server = Echo(ends[0])
    hide = "mount -t tmpfs -o mode=700 none /sys/module"
    with changed(ends[1].host, hide, "umount /sys/module"), nothing_on_rdma(ends):
        client = Steady(ends[1], server)
        client.wait_for(TCP, REASON)
        go_on_for_a_while(client)
        client.finish()
