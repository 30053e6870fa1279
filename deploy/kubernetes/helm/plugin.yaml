# Helm 4 takes only a plugin as a post-renderer. This one runs the oomwatch that is on PATH.
apiVersion: v1
type: postrenderer/v1
name: oomwatch
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: oomwatch
      args: [inject]
