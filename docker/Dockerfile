ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS site-build
COPY . /source
ENV PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1 PIP_PYTHON=/opt/silofit/bin/python
RUN python -m venv --without-pip /opt/silofit \
    && python -m pip install --requirement /source/docker/site-requirements.txt \
        opendp adbc-driver-postgresql adbc-driver-sqlite \
    && python -m pip install --no-deps /source \
    && cd /opt/silofit/lib/python3*/site-packages \
    && rm -r pyarrow/include \
    && find numpy pyarrow -type d -name tests -prune -exec rm -r {} +

FROM site-build AS build
RUN python -m pip install /source \
    && cd /opt/silofit/lib/python3*/site-packages \
    && find matplotlib numba scipy -type d -name tests -prune -exec rm -r {} +

FROM ${BASE} AS runtime
# The sites share a machine, so each keeps to one BLAS thread.
ENV PATH=/opt/silofit/bin:$PATH \
    HOME=/tmp \
    OPENBLAS_NUM_THREADS=1 \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
# A new volume takes the mode of this folder, so any user can keep a ledger or a queue there.
RUN mkdir --mode 1777 /state
USER 1000:1000
WORKDIR /tmp
CMD ["silofit", "--help"]

FROM runtime AS site
COPY --from=site-build /opt/silofit /opt/silofit

FROM runtime
COPY --from=build /opt/silofit /opt/silofit
COPY docker/prepare.py /opt/prepare.py
COPY silofit/flower_app /opt/flower_app
