"""Where Triton's interpreter must be helped to do what a GPU does."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.support.heads import multiply_without_upcasting


def multiply_as_a_gpu_does(monkeypatch):
    """It would cut off the bits that bf16 lacks, multiply bf16 as integers, and take only a constant in a `range`."""
    dot, patch_tensor = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    def converted(values, source, *_):
        if source == tl.bfloat16:
            return values.astype(np.uint32) << 16
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    def widened(handle):
        is_bf16 = handle.dtype == tl.bfloat16
        values = converted(handle.data, tl.bfloat16).view(np.float32) if is_bf16 else handle.data
        return interpreter.TensorHandle(values.astype(np.float32), tl.float32)

    def with_any_range(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    multiply_without_upcasting(monkeypatch)
    monkeypatch.setattr(interpreter, "_convert_float", converted)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_any_range)
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
