# An image for a site or the server. docs/how-to/containers.md says how to run it and add the packages that jobs need.
ARG BASE=debian:12-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
COPY . /source
ARG PACKAGES=""
RUN python3 -m venv /opt/ccwf && /opt/ccwf/bin/pip install --no-cache-dir /source ${PACKAGES}

FROM python
COPY --from=build /opt/ccwf /opt/ccwf
RUN useradd --uid 10001 --user-group --home-dir /tmp ccwf && install -d -o ccwf -g ccwf -m 700 /state
USER 10001:10001
ENV PATH=/opt/ccwf/bin:$PATH

# tini passes SIGTERM on to the daemon alone, which then stops its jobs so that they can go on. It also reaps orphans.
ENTRYPOINT ["tini", "--", "ccwf"]
CMD ["site", "/kit"]
