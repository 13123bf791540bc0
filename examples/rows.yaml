# A custom network, loss and sweep, as rows of the demo. docs/extending.md explains them.
# Paths are relative to the working directory.

ablations:
  convnet:
    label: Convolutional network
    model: {network: examples/convnet.py:ConvNet, options: {width: 32}}
  huber:
    label: Huber loss
    training: {loss: examples/losses.py:huber}

runs:
  convnets:
    label: ConvNet
    model: {network: examples/convnet.py:ConvNet}
    sweep: {model.options.width: [16, 32, 64]}
