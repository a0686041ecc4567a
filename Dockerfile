FROM python:3.12.11-slim-bookworm

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY engine engine
COPY models models
COPY connectors connectors
RUN pip install --no-cache-dir --constraint constraints.txt '.[registry]' && useradd --create-home offbeat

USER offbeat
WORKDIR /home/offbeat
# Compiles the hot loops into the image, so that a new container need not.
RUN python -m offbeat.warm_up
EXPOSE 8750
HEALTHCHECK --start-period=120s \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8750/healthz')"]
ENTRYPOINT ["offbeat"]
CMD ["run", "-c", "/etc/offbeat.toml"]
