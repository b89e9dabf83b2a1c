# Start with deploy/up, which makes the two secrets. Further settings go in deploy/.env.
name: searxng-mcp

services:
  searxng:
    image: docker.io/searxng/searxng:latest
    restart: unless-stopped
    environment:
      SEARXNG_SECRET: ${SEARXNG_SECRET:?run deploy/up}
    volumes:
      - ./searxng.yml:/etc/searxng/settings.yml:ro

  mcp:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    depends_on: [searxng]
    env_file: .env
    environment:
      SEARXNG_URL: http://searxng:8080
      SEARXNG_MCP_TOKEN: ${SEARXNG_MCP_TOKEN:?run deploy/up}
      SEARXNG_SECRET: "" # SearXNG's alone
    ports:
      - 127.0.0.1:3009:3009
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 60s
