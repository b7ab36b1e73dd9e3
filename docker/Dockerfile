ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS build
COPY . /source
RUN python -m venv --without-pip /opt/silofit \
    && python -m pip --python /opt/silofit/bin/python install --no-cache-dir --constraint /source/constraints.txt /source \
    && cd /opt/silofit/lib/python3*/site-packages \
    && rm -r pyarrow/include \
    && find matplotlib numba pyarrow scipy -type d -name tests -prune -exec rm -r {} +

FROM ${BASE}
COPY --from=build /opt/silofit /opt/silofit
COPY docker/prepare.py /opt/prepare.py
COPY silofit/flower_app /opt/flower_app
# The sites share a machine, so each keeps to one BLAS thread.
ENV PATH=/opt/silofit/bin:$PATH \
    HOME=/tmp \
    OPENBLAS_NUM_THREADS=1 \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
USER 1000:1000
WORKDIR /tmp
CMD ["silofit", "--help"]
