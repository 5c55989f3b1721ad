"""The GPU bundle's test of real CUDA tensors, with each of PyTorch's allocators. It prints cases as cmocka would."""

import re

ALLOCATORS = {"default_allocator": "expandable_segments:False", "expandable_segments": "expandable_segments:True"}


def obstacle():
    try:
        import numpy  # noqa: F401
        import torch
    except ImportError as problem:
        return f"this Python lacks {problem.name}"
    return None if torch.cuda.is_available() else "PyTorch finds no GPU"


def run(name, setting):
    import torch_ranks

    result = torch_ranks.launch("cuda:0", PYTORCH_CUDA_ALLOC_CONF=setting)
    print(re.sub(r"(\[ RUN      \] |\[       OK \] )", rf"\1{name}/", result.stdout))
    print(f"[ RUN      ] {name}\n{'[  FAILED  ]' if result.returncode else '[       OK ]'} {name}", flush=True)


if __name__ == "__main__":
    reason = obstacle()
    for name, setting in ALLOCATORS.items():
        if reason:
            print(f"[ RUN      ] {name}\n{reason}\n[  SKIPPED ] {name}")
        else:
            run(name, setting)
