"""Classify a picture with ResNet-50's published weights, from Hugging Face's hub or a folder."""

import argparse

import numpy as np
from PIL import Image, ImageOps

import dpkernels as dk
from helpers.networks import hub

ARCHITECTURE = {
    "model_type": "resnet",
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def pretrained(model):
    """Its parameters and its configuration. Each batch norm is folded into its convolution."""
    config = hub.configuration(model, ARCHITECTURE)
    tensors = dk.load(hub.file_of(model, "model.safetensors"))

    def folded(name):
        parts = "weight", "bias", "running_mean", "running_var"
        gain, bias, mean, variance = (tensors[f"{name}.normalization.{each}"] for each in parts)
        factor = dk.multiply(gain, dk.rsqrt(dk.add(variance, 1e-5)))
        weight = dk.multiply(tensors[f"{name}.convolution.weight"], factor[:, None, None, None])
        return weight, dk.subtract(bias, dk.multiply(mean, factor))

    def block(name):
        has_shortcut = f"{name}.shortcut.convolution.weight" in tensors
        layers = [folded(f"{name}.layer.{n}") for n in range(3)]
        return layers, folded(f"{name}.shortcut") if has_shortcut else None

    stages = [
        [block(f"resnet.encoder.stages.{stage}.layers.{n}") for n in range(depth)]
        for stage, depth in enumerate(config["depths"])
    ]
    head = tensors["classifier.1.weight"], tensors["classifier.1.bias"]
    return (folded("resnet.embedder.embedder"), stages, head), config


@dk.jit
def logits(params, pictures):
    """For pictures of (batch, 3, height, width)."""
    stem, stages, (weight, bias) = params
    x = dk.nn.max_pool(dk.relu(dk.nn.conv(pictures, *stem, stride=2, padding=3)), 3, 2, 1)
    for number, stage in enumerate(stages):
        for place, ((narrow, middle, widen), shortcut) in enumerate(stage):
            stride = 2 if number and not place else 1
            y = dk.relu(dk.nn.conv(dk.relu(dk.nn.conv(x, *narrow)), *middle, stride, padding=1))
            x = dk.relu(
                dk.nn.conv(y, *widen) + (dk.nn.conv(x, *shortcut, stride) if shortcut else x)
            )
    return dk.mean(x, (2, 3)) @ weight.T + bias


def prepared(path, model):
    """The upright picture's middle, scaled and normalised as in the model's training."""
    recipe = hub.configuration(model, {}, "preprocessor_config.json")
    picture, side = ImageOps.exif_transpose(Image.open(path)), recipe["size"]
    if picture.mode.startswith("I"):  # 16 bits, which converting would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    shorter = int(side / recipe["crop_pct"])
    width, height = (each * shorter // min(picture.size) for each in picture.size)
    picture = picture.convert("RGB").resize((width, height), recipe["resample"])
    middle = np.asarray(picture)[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    normalised = (middle / 255 - recipe["image_mean"]) / recipe["image_std"]
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--model", default="microsoft/resnet-50")
    options = parser.parse_args()
    try:
        pictures = prepared(options.picture, options.model)
        params, config = pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    chances = dk.asnumpy(dk.softmax(logits(params, dk.asarray(pictures))))[0]
    for label in np.argsort(-chances)[:5]:
        print(f"{chances[label]:6.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main()
