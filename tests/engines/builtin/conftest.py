import os

import torch

# Triton reads this when a kernel is defined, so it comes before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
