# From the repository's root: docker build --file deploy/Dockerfile --tag parkade .
# For an NVIDIA card add `--build-arg EXTRAS=cuda13`. That brings its own compiler, so the base image needs no CUDA.

FROM python:3.11-bookworm AS build
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/parkade \
 && /opt/parkade/bin/pip install --no-cache-dir --constraint requirements.lock ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/parkade /opt/parkade
RUN useradd --uid 10001 --home-dir /data --create-home parkade
USER 10001

# Downloads, converted models and compiled kernels are all cached under the home folder.
VOLUME /data
ENV HOME=/data PATH=/opt/parkade/bin:$PATH PARKADE_HOST=0.0.0.0 PARKADE_PORT=8000 PARKADE_LOG_FORMAT=json
EXPOSE 8000

# A first start may have a model to download.
HEALTHCHECK --start-period=30m CMD ["python", "-c", \
  "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PARKADE_PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["parkade"]
CMD ["serve"]
