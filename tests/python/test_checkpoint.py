import gc
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_fp4 import assert_product, decode, random_parts

import rafter

save_file = pytest.importorskip("safetensors.torch").save_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def modelopt(codes, scales):
    return {
        "up.weight": codes,
        "up.weight_scale": scales.view(torch.float8_e4m3fn),
        "up.weight_scale_2": torch.tensor(0.25),
        "up.input_scale": torch.tensor(0.5),
    }


def compressed_tensors(codes, scales):
    return {
        "up.weight_packed": codes,
        "up.weight_scale": scales.view(torch.float8_e4m3fn),
        "up.weight_global_scale": torch.tensor([4.0]),
        "up.input_global_scale": torch.tensor([2.0]),
    }


def test_scales_can_be_tiled_as_they_are_loaded(path, device):
    codes = torch.randint(256, (130, 48), dtype=torch.uint8)
    save_file(modelopt(codes, torch.randint(127, (130, 6), dtype=torch.uint8)), path)
    plain, tiled = (
        rafter.load_weights(path, device=device, scale_layout=layout)["up.weight"]
        for layout in ("row_major", "tiled")
    )
    assert (tiled.scale_layout, tiled.scales.numel()) == ("tiled", 256 * 8)
    assert torch.equal(tiled.dequantize(), plain.dequantize())
    assert tiled.input_scale == 0.5
    with pytest.raises(ValueError, match="scale_layout is 'swizzled'"):
        rafter.load_weights(path, scale_layout="swizzled")


def test_plain_tensors(path, device):
    dtypes = [torch.bfloat16, torch.float32, torch.int64, torch.bool, torch.float8_e4m3fn]
    saved = {str(dtype): (9 * torch.randn(3, 5)).to(dtype) for dtype in dtypes}
    saved |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4)}
    save_file(saved, path)
    loaded = rafter.load_weights(path, device=device)
    assert loaded.keys() == saved.keys()
    for name, tensor in saved.items():
        assert (loaded[name].dtype, loaded[name].device.type) == (tensor.dtype, device)
        assert torch.equal(loaded[name].cpu().double(), tensor.double())


@pytest.mark.parametrize("layout", [modelopt, compressed_tensors])
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_nvfp4(path, device, layout, framework):
    codes, scales = random_parts((24, 64))
    save_file(layout(codes, scales), path)
    weights = rafter.load_weights(str(path), framework=framework)
    assert list(weights) == ["up.weight"]
    w = weights["up.weight"].to(device)
    assert w.input_scale.item() == 0.5
    x = torch.randn(3, 64, device=device).bfloat16()
    assert_product(rafter.linear(x, w), x, decode(codes, scales, 0.25).to(device))
    assert rafter.quantize(x, global_scale=w.input_scale).global_scale.item() == 0.5


@pytest.mark.parametrize("input_scale", [0.0, 1e-40])
def test_an_uncalibrated_input_scale_is_none(path, input_scale):
    save_file(
        modelopt(*random_parts((8, 64))) | {"up.input_scale": torch.tensor(input_scale)}, path
    )
    assert rafter.load_weights(path)["up.weight"].input_scale is None


def test_sharded_mxfp4_experts(tmp_path):
    codes, scales = random_parts((2, 8, 64), "mxfp4")
    parts = {"mlp.down_proj_blocks": codes.unflatten(-1, (2, 16)), "mlp.down_proj_scales": scales}
    shards = {name: f"{index}.safetensors" for index, name in enumerate(parts)}
    for name, shard in shards.items():
        save_file({name: parts[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    w = rafter.load_weights(tmp_path)["mlp.down_proj"]
    assert torch.equal(w.dequantize().double(), decode(codes, scales, format="mxfp4"))


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_the_last_view_keeps_the_file_mapped(path, framework):
    save_file({"a": torch.arange(4096.0), "b": torch.ones(2)}, path)
    contents = path.read_bytes()
    view = rafter.load_weights(path, framework=framework)["a"][4000:]
    gc.collect()
    assert is_mapped(path)
    view += 1
    assert view.tolist() == list(range(4001, 4097))
    del view
    assert not is_mapped(path)
    assert path.read_bytes() == contents


def test_numpy_alone_widens_bfloat16(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    rafter._arrays.dtype_in.cache_clear()
    saved = torch.randn(3, 5).bfloat16()
    save_file({"norm": saved}, path)
    loaded = rafter.load_weights(path, framework="numpy")["norm"]
    assert loaded.dtype == np.float32
    assert (loaded == saved.float().numpy()).all()


def test_faults_name_the_file_and_the_tensor(path):
    with pytest.raises(FileNotFoundError):
        rafter.load_weights(path)
    codes, scales = random_parts((24, 64))
    scales[5, 2] = 0x7F
    save_file(modelopt(codes, scales), path)
    with pytest.raises(OSError, match=r"model\.safetensors.*up\.weight"):
        rafter.load_weights(path)
    assert not is_mapped(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(OSError, match=r"model\.safetensors"):
        rafter.load_weights(path)
