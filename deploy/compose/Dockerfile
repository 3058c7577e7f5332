# The servers of the local control plane: the builds that the tests use.
FROM mambaorg/micromamba:2
USER root
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
      kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 openssl \
 && micromamba clean --all --yes
ENV PATH=/opt/conda/bin:$PATH
