import pytest

from baton.errors import BatonError
from baton.runtime import binding


def test_a_node_binds_its_device_and_keeps_its_active_rdma_ports(tmp_path, monkeypatch):
    for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        (tmp_path / device / "ports" / "1").mkdir(parents=True)
        (tmp_path / device / "ports" / "1" / "state").write_text(state)
    monkeypatch.setattr(binding, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(binding, "interface_of", {"192.0.2.7": "eth1", "127.0.0.1": "lo"}.get)
    variables = binding.node_variables("192.0.2.7")
    assert variables.pop("UCX_NET_DEVICES") == "eth1,mlx5_0:1"
    assert set(variables.values()) == {"192.0.2.7"}
    assert binding.node_variables("localhost")["UCX_NET_DEVICES"] == "lo"
    with pytest.raises(BatonError, match="no network device"):
        binding.node_variables("192.0.2.8")
