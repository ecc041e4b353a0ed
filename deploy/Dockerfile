# A run-only sharkrun that serves a mounted bundle. Build it from the root of a clone:
#   docker build -f deploy/Dockerfile -t sharkrun .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY sharkrun sharkrun
RUN python -m venv /opt/sharkrun && /opt/sharkrun/bin/pip install --no-cache-dir .

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home sharkrun && install -d -o sharkrun /var/cache/sharkrun
COPY --from=build /opt/sharkrun /opt/sharkrun
ENV PATH=/opt/sharkrun/bin:$PATH SHARKRUN_CACHE=/var/cache/sharkrun
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["sharkrun", "serve", "--host", "0.0.0.0"]
CMD ["--vmfb", "/models/model.vmfb"]
