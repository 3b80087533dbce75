# Intel's Gaudi image brings habana_frameworks and its own torch. docs/deploying.md says how to run this.
ARG BASE_IMAGE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
FROM ${BASE_IMAGE}

ARG PIP_NO_CACHE_DIR=1
# docs/serving.md lists the other releases that are accepted.
ARG VLLM_VERSION=0.30.0
COPY scripts/install_vllm.sh /opt/hpu_attn/scripts/
RUN /opt/hpu_attn/scripts/install_vllm.sh python3 "${VLLM_VERSION}"

COPY . /opt/hpu_attn
# The pin keeps Habana's torch, and with it the image's torchvision.
RUN python3 -m pip install --no-build-isolation "/opt/hpu_attn[images,redis]" \
    "torch==$(python3 -c 'import importlib.metadata as m; print(m.version("torch"))')"

# The compiled recipes, the models and vLLM's own files all follow this variable.
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=1h CMD ["python3", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["hpu-attn"]
CMD ["doctor"]
