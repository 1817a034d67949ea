FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends python3-psycopg2 python3-redis
WORKDIR /app
COPY *.py ./
USER nobody
EXPOSE 8000
CMD ["python3", "web.py"]
