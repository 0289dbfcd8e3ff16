"""The rule alone: nothing here opens a socket."""

from ipaddress import IPv4Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.media.addresses import forbidden_kind

KINDS = {
    "loopback": """127.0.0.1 127.255.255.254 0.0.0.0 0 ::1 [::1] :: 0:0:0:0:0:0:0:1 ::ffff:127.0.0.1
        ::FFFF:7F00:1 64:ff9b::7f00:1 127.1 127.0.1 2130706433 0x7f000001 0177.0.0.1 0x7F.1
        127.0.0.1.""",
    "link-local": "169.254.0.1 169.254.169.254 2852039166 ::ffff:a9fe:a9fe fe80::1 fe80::1%eth0",
    "private": """10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 012.1 100.64.0.1 0.1.2.3
        198.18.0.1 192.0.0.192 192.0.2.1 168.63.129.16 240.0.0.1 255.255.255.255 fc00::1
        fd00:ec2::254 fec0::1 ::ffff:10.0.0.1 ::127.0.0.1 ::ffff:0:7f00:1 64:ff9b::a00:1
        64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1""",
    "multicast": "224.0.0.1 239.255.255.250 ff02::1 ff0e::1",
    "malformed": "localhost example.org 1.2.3.4.5 256.0.0.1 08.8.8.8 ::g 8.8.8.8/8 \uff18.8.8.8 .",
    None: """8.8.8.8 172.15.255.255 172.32.0.0 100.128.0.0 134744072 ::ffff:8.8.8.8
        64:ff9b::808:808 2606:4700::1111 [2001:4860:4860::8888]""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_address_is_of_its_kind(kind):
    hosts = KINDS[kind].split()
    assert {host: forbidden_kind(host) for host in hosts} == dict.fromkeys(hosts, kind)


@pytest.mark.parametrize("host", ["", "8.8.8.8 x", "8.8.8.8\0"])
def test_what_is_only_partly_an_address_is_refused(host):
    assert forbidden_kind(host) == "malformed"


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([0, 8, 10, 100, 127, 169, 172, 192, 224]), st.binary(min_size=3, max_size=3))
def test_no_spelling_changes_the_verdict(first, rest):
    address = IPv4Address(bytes([first]) + rest)
    octal = ".".join(f"0{part:o}" for part in address.packed)
    spellings = [str(int(address)), hex(int(address)), octal, f"{first}.{int.from_bytes(rest)}"]
    spellings += [f"::ffff:{address}", f"64:ff9b::{address}"]
    assert {forbidden_kind(each) for each in spellings} == {forbidden_kind(str(address))}
