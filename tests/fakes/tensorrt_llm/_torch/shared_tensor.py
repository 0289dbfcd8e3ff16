"""Tensors shared between processes of this host: a file stands for the memory that one holds."""

import uuid
from pathlib import Path


class SharedTensorContainer:
    def __init__(self, info):
        self._info = info

    @staticmethod
    def _share(folder, content, rows):
        file = Path(folder, uuid.uuid4().hex)
        file.write_bytes(content)
        return {"method_key": 1, "tensor_size": [rows, 8], "storage_handle": str(file)}

    @classmethod
    def from_dict(cls, tensor_info):
        return cls(tensor_info)

    def get_local_view(self):
        """The producer has its memory back after this, so it works once."""
        file = Path(self._info["storage_handle"])
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            raise RuntimeError("CUDA error: invalid resource handle") from None
        file.unlink()
        return content
