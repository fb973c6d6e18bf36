"""How text, images and sound become a model's arrays: in its bundle, and as samples for the compiler.

`runtime/inputs` does the work on the device. These files find its settings, and hold them to the model's own.
"""
