# llama.cpp's own server image, with a model and its prices. README.md has the commands.
ARG BASE=ghcr.io/ggml-org/llama.cpp:server
FROM ${BASE}
ARG MANIFEST
# An image without its label would be free to call.
RUN test -n "$MANIFEST"
LABEL org.privasys.manifest=${MANIFEST}
# In the image, so that the digest which callers attest names the weights too.
COPY --chown=nobody model.gguf /model.gguf
USER nobody
CMD ["--model", "/model.gguf", "--host", "0.0.0.0", "--port", "8080", "--alias", "smol", "--ctx-size", "4096", "--parallel", "1", "--cache-ram", "0"]
