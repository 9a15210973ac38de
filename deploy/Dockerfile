# From the project's root: docker build -f deploy/Dockerfile -t assent .
FROM rust:1.100-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source --root /installed && install -d /installed/data

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /installed/bin/assent /usr/local/bin/assent
COPY --from=build --chown=65532:65532 /installed/data /var/lib/assent
ENV ASSENT_LISTEN=0.0.0.0:7410 ASSENT_DATA=/var/lib/assent
VOLUME /var/lib/assent
EXPOSE 7410
ENTRYPOINT ["assent"]
CMD ["serve"]
