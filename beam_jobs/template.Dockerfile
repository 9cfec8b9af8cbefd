# The Flex Template's launcher: the worker image, with Google's launcher program added.
# docs/dataflow.md has the commands that build it.
ARG LAUNCHER_IMAGE
ARG WORKER_IMAGE

FROM ${LAUNCHER_IMAGE} AS launcher

FROM ${WORKER_IMAGE}
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
COPY beam_jobs/template.py ./
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/dien-batch/template.py
ENTRYPOINT ["/opt/google/dataflow/python_template_launcher"]
