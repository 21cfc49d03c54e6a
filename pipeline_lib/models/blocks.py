"""Find the repeated blocks of any transformer: the units that are checkpointed, compiled, offloaded and sharded."""

from collections.abc import Iterator

from torch import nn

_RUN_FIRST = "vace_blocks."  # Wan VACE's are registered after the main blocks.


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name and in the order that they run: the members of the `nn.ModuleList`s that lie nearest to the top.

    Deeper lists are parts of layers.
    """
    level = {"": model}
    while level:
        lists = {prefix: module for prefix, module in level.items() if isinstance(module, nn.ModuleList)}
        lists = dict(sorted(lists.items(), key=lambda each: not each[0].endswith(_RUN_FIRST)))
        if blocks := {name: block for prefix, each in lists.items() for name, block in _members(each, prefix)}:
            return blocks
        level = {
            f"{prefix}{name}.": child for prefix, module in level.items() for name, child in module.named_children()
        }
    return {}


def _members(container: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Containers are never called, so those within are opened too."""
    for name, child in container.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def block_linears(model: nn.Module) -> dict[str, int]:
    """The base model's linear layers that hold nearly all of its blocks' weights, each with its block's number."""
    return {
        f"{prefix}.{name}": number
        for number, (prefix, block) in enumerate(find_blocks(model).items())
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and "norm" not in name and "lora_" not in name
    }
