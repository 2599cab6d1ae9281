ARG BASE=python:3.15-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN apt-get update -qq && apt-get install -qq --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY requirements.txt requirements-build.txt ./
# The build backend is locked by hash too, and stays out of the final image with pip and gcc.
RUN python -m venv /opt/builder \
 && /opt/builder/bin/pip install -q --require-hashes --only-binary :all: -r requirements-build.txt \
 && python -m venv --without-pip /opt/tollhouse \
 && /opt/builder/bin/pip --python /opt/tollhouse/bin/python \
      install -q --require-hashes --only-binary :all: -r requirements.txt
COPY . .
RUN TOLLHOUSE_COMPILE=1 /opt/builder/bin/pip wheel -q --no-deps --no-build-isolation -w dist . \
 && /opt/builder/bin/pip --python /opt/tollhouse/bin/python install -q --no-deps dist/*.whl

FROM ${BASE}
# For the rule that keeps apps away from the engine's host, and for Azure's evidence.
RUN apt-get update -qq \
 && apt-get install -qq --no-install-recommends iptables tpm2-tools \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/tollhouse /opt/tollhouse
ENV PATH=/opt/tollhouse/bin:$PATH
EXPOSE 8443
HEALTHCHECK --interval=5s --timeout=5s --start-period=5m CMD ["python", "-c", \
  "import ssl, urllib.request as r; r.urlopen('https://127.0.0.1:8443/healthz', context=ssl._create_unverified_context())"]
ENTRYPOINT ["tollhouse"]
CMD ["serve", "--config", "/etc/tollhouse/tollhouse.toml"]
