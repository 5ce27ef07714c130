# A page, a store behind it with a password and a volume, and a step that prepares that volume.
x-busybox: &busybox
  image: ${BUSYBOX:-busybox:1.37}
  init: true

services:
  seed:
    <<: *busybox
    command: sh -c 'test -e /data/note || echo "hello since $$(date)" >/data/note'
    volumes:
      - notes:/data

  store:
    <<: *busybox
    restart: unless-stopped
    command: sh -c 'echo "/:web:$$STORE_PASSWORD" >/tmp/httpd.conf && exec httpd -f -p 9000 -h /data -c /tmp/httpd.conf'
    environment:
      STORE_PASSWORD: change-me-before-use
    volumes:
      - notes:/data
    healthcheck:
      test: netstat -ltn | grep -q :9000
      interval: 5s
    depends_on:
      seed:
        condition: service_completed_successfully

  web:
    build:
      context: web
      args:
        BUSYBOX: ${BUSYBOX:-busybox:1.37}
    restart: unless-stopped
    environment:
      - STORE_URL=http://web:change-me-before-use@store:9000
    ports:
      - 127.0.0.1:${WEB_PORT:-8080}:8000
    deploy:
      resources:
        limits:
          memory: 64M
    depends_on:
      store:
        condition: service_healthy

volumes:
  notes:
