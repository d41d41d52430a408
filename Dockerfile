# docker build -t biggae .
# docker run --rm -u "$(id -u)" -v "$PWD:/data" biggae fit edges.csv -o z.parquet

# The newest Python that DGL has a wheel for.
FROM python:3.11-slim-bookworm

# For a GPU, give --build-arg TORCH_INDEX=https://pypi.org/simple, and run with --gpus all.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /opt/biggae
COPY constraints.txt .
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" -r constraints.txt
COPY pyproject.toml README.md ./
COPY biggae biggae
COPY jobs jobs
RUN pip install --no-cache-dir -c constraints.txt ".[formats,delta]"

# Any user id may write here. Mount /tmp/numba to keep the compiled kernels between runs.
ENV HOME=/tmp USER=biggae NUMBA_CACHE_DIR=/tmp/numba
USER 1000
WORKDIR /data
ENTRYPOINT ["biggae"]
CMD ["--help"]
