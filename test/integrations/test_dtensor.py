"""DTensors, on two gloo processes."""

from support import output_of, start_python


def test_ops_run_on_shards_or_through_eager_and_agree_with_whole_tensors(tmp_path):
    code = "from integrations.dtensor_ranks import main; main({}, '{}')"
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [start_python(code.format(rank, tmp_path / "store"), **env) for rank in range(2)]
    assert all("agreed" in output_of(rank) for rank in ranks)
