# Build from the repository's root: docker build -f deploy/Dockerfile .
FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE searxng_mcp.py ./
RUN python -m venv /opt/searxng-mcp && /opt/searxng-mcp/bin/pip install --no-cache-dir ".[documents]"

FROM python:3.13-slim
COPY --from=build /opt/searxng-mcp /opt/searxng-mcp
USER 65534:65534
ENV PATH=/opt/searxng-mcp/bin:$PATH SEARXNG_MCP_TRANSPORT=http SEARXNG_MCP_HOST=0.0.0.0 SEARXNG_MCP_PORT=3009
EXPOSE 3009
HEALTHCHECK --interval=30s --timeout=5s --start-period=10s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SEARXNG_MCP_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["searxng-mcp"]
