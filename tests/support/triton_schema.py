import importlib.metadata
import runpy


def triton_schema():
    # By its file, since importing the package would need gRPC.
    file = importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    return runpy.run_path(file)
