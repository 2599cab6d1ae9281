# From the root of the repository:
#
#   docker build -f deploy/example/Dockerfile -t example \
#     --build-arg MANIFEST="$(tollhouse manifest label tollhouse/demo/privasys.json)" tollhouse/demo
ARG BASE=python:3.15-slim
FROM ${BASE}
ARG MANIFEST
# An image without its label would be free to call.
RUN test -n "$MANIFEST"
LABEL org.privasys.manifest=${MANIFEST}
COPY tool.py /app/
USER nobody
STOPSIGNAL SIGINT
CMD ["python", "-u", "/app/tool.py"]
