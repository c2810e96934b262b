# From the repository's root: docker build -f infra/Dockerfile -t walbrook .
FROM python:3.14-slim

COPY --from=eclipse-temurin:25-jre /opt/java/openjdk /opt/java
ENV JAVA_HOME=/opt/java \
    NUMBA_CACHE_DIR=/home/walbrook/.cache/numba

# Spark's start script calls ps.
RUN apt-get update && apt-get install -y --no-install-recommends procps && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source pip install --no-cache-dir '/source[spark]'
# A new named volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 10001 walbrook && install -d -o walbrook /lake /state

USER 10001
WORKDIR /home/walbrook
RUN walbrook jars && python -m walbrook.worker.kernels

EXPOSE 8083
ENTRYPOINT ["walbrook"]
CMD ["--help"]
