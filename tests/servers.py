"""Model servers on loopback: KServe's own, and a plain one that can be made to misbehave."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


@contextmanager
def kserve_serving(model, datatype="FP32", shape=None):
    import fastapi
    import kserve
    import uvicorn
    from kserve.protocol.dataplane import DataPlane
    from kserve.protocol.rest.v2_endpoints import register_v2_endpoints

    class Served(kserve.Model):
        async def get_input_types(self):
            return [{"name": "pixels", "datatype": datatype, "shape": shape}] if shape else []

        async def predict(self, payload, headers=None):
            images = torch.tensor(payload.inputs[0].as_numpy()).float()
            assert images.ndim == (len(shape) if shape else 4)
            with torch.no_grad():
                scores = model(images.view(-1, *images.shape[-3:])).softmax(1).view(*images.shape[:-3], -1)
            output = kserve.InferOutput("scores", list(scores.shape), datatype)
            values = scores.numpy().astype(datatype.replace("FP", "float"))
            output.set_data_from_numpy(values, binary_data=payload.use_binary_outputs)
            return kserve.InferResponse(
                "answer",
                self.name,
                [output],
                use_binary_outputs=payload.use_binary_outputs,
                requested_outputs=payload.request_outputs,
            )

    served, repository, app = Served("mine"), kserve.ModelRepository(), fastapi.FastAPI()
    served.ready = True
    repository.update(served)
    app.add_exception_handler(kserve.errors.InvalidInput, kserve.errors.invalid_input_handler)
    register_v2_endpoints(app, DataPlane(repository), None)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v2/models/mine"
        finally:
            server.should_exit = True
            thread.join()


class Plain(ThreadingHTTPServer):
    """It takes 8-bit NHWC images and gives labels. `fault(number)` may return a request's (status, body)."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.requests, self.fault = model, [], lambda number: None
        self.url = f"http://127.0.0.1:{self.server_port}/v2/models/mine"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"inputs": [{"name": "pixels", "datatype": "UINT8", "shape": [-1, 32, 32, 3]}]})

    def do_POST(self):
        (tensor,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        count = tensor["shape"][0]
        self.server.requests.append((time.monotonic(), count, self.headers["Authorization"]))
        images = torch.tensor(tensor["data"]).view(tensor["shape"]).permute(0, 3, 1, 2) / 255
        output = {"datatype": "INT64", "shape": [count], "data": self.server.model(images).argmax(1).tolist()}
        self._send(*self.server.fault(len(self.server.requests)) or (200, {"outputs": [output]}))

    def _send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
