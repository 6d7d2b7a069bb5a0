"""Runs vLLM's CUDA wheel on a CPU. vLLM finds this plugin through the .dist-info folder beside it.

Only the paged cache's compiled operators are replaced. The models, loaders, scheduler and prefix cache are vLLM's.
"""


def platform_name():
    return f"{__name__}.platform.TorchPlatform"
