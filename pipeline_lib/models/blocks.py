"""Find the repeated blocks of any transformer: the units that are checkpointed, compiled, offloaded and sharded."""

from torch import nn


def find_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The members of its outermost `nn.ModuleList`s, by name."""
    blocks = {}
    for name, child in model.named_children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(model, nn.ModuleList) and not is_container:
            blocks[prefix + name] = child
        else:
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks


def block_linears(model: nn.Module) -> dict[str, int]:
    """The base model's linear layers that hold nearly all of its blocks' weights, each with its block's number."""
    return {
        f"{prefix}.{name}": number
        for number, (prefix, block) in enumerate(find_blocks(model).items())
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and "norm" not in name and "lora_" not in name
    }
