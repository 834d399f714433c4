"""A small model in the layout of SevenNet's checkpoints, written without torch."""

import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import dpkernels as dk
from dpkernels.atomistic.sevennet import convert


def _torch_modules():
    utils, torch = types.ModuleType("torch._utils"), types.ModuleType("torch")
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    return {"torch": torch, "torch._utils": utils}


def _checkpoint(model, changes):
    settings, state = model._settings, {}
    for name, values in model.params.items():
        layer, _, part = name.removeprefix("layer").partition(".")
        theirs = convert._NAMES.get(name) or (
            f"{layer}_convolution.weight_nn.layer{part[6:]}.weight"
            if part.startswith("radial")
            else f"{layer}_{convert._LAYER_NAMES[part]}.linear.weight"
        )
        state[theirs] = dk.asnumpy(values)
    for number, value in enumerate(settings.denominators):
        state[f"{number}_convolution.denominator"] = dk.asnumpy([value], "f4")
    envelope = {"cutoff_function_name": "poly_cut", "poly_cut_p_value": 6}
    config = {
        **{name: wanted for name, (wanted, _) in convert._REQUIRED.items()},
        **{name: {"e": "silu"} for name in ("act_scalar", "act_gate")},
        "version": "0.11.0",
        "is_parity": False,
        "self_connection_type": "linear",
        "radial_basis": {"radial_basis_name": "bessel", "bessel_basis_num": settings.basis_size},
        "cutoff_function": envelope,
        "irreps_manual": settings.irreps,
        "num_convolution_layer": len(settings.denominators),
        "_type_map": model.element_rows,
        "lmax_edge": settings.edge_degree,
        "cutoff": settings.cutoff,
        "weight_nn_hidden_neurons": settings.radial_widths,
    }
    return {"config": {**config, **changes}, "model_state_dict": state}


def write_torch_archive(path, model, **changes):
    modules, storages, program = _torch_modules(), [], io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, memoryview):
                storages.append(value.tobytes())
                kind = modules["torch"].FloatStorage
                return "storage", kind, str(len(storages)), "cpu", value.nbytes // 4
            return None

        def reducer_override(self, value):
            if not hasattr(value, "strides"):
                return NotImplemented
            strides = tuple(step // 4 for step in value.strides)
            rebuild = modules["torch._utils"]._rebuild_tensor_v2
            return rebuild, (memoryview(value), 0, value.shape, strides)

    with mock.patch.dict(sys.modules, modules):
        Pickler(program, 2).dump(_checkpoint(model, changes))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", program.getvalue())
        for number, content in enumerate(storages, 1):
            archive.writestr(f"archive/data/{number}", content)
