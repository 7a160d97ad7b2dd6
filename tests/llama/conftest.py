import functools

import pytest
from llama_support import write_model


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    @functools.cache
    def made(architecture="llama"):
        path = tmp_path_factory.mktemp("gguf") / f"{architecture}.gguf"
        write_model(path, architecture)
        return str(path)

    return made
