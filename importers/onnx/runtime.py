"""Runs an ONNX model in onnxruntime or, where that cannot load it, in the reference evaluator."""

from functools import cached_property
from typing import Any

import onnx

from ...errors import SolverError


class OnnxRuntime:
    def __init__(self, content: bytes) -> None:
        self.content = content

    def __reduce__(self) -> tuple[type[OnnxRuntime], tuple[bytes]]:
        return OnnxRuntime, (self.content,)

    def run(self, output_names: list[str], feed: dict[str, Any]) -> list[Any]:
        try:
            return list(self._session.run(output_names, feed))
        except Exception as error:  # the runtimes' errors share no narrower base class
            raise SolverError(f"the ONNX runtime cannot run this network: {error}") from error

    @cached_property
    def _session(self) -> Any:
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])
        except Exception:  # noqa: BLE001 (it is absent, or lacks this opset or a float64 operator)
            from .reference_runtime import create_reference_evaluator

            return create_reference_evaluator(onnx.load_model_from_string(self.content))
