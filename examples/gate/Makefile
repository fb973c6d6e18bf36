# Builds a bundle, and fails if it is worse than the baseline in version control.
#
#   make baseline    accepts the current bundle; commit baseline.json
#   make gate        compares, and leaves diff.md for a pull request
MODEL ?= model.pt
TARGET ?= edge.yaml
OPTIONS ?=
THRESHOLDS ?= --threshold latency=5%

.PHONY: gate baseline bundle

gate: bundle
	qplan diff baseline.json build --markdown $(THRESHOLDS) > diff.md

baseline: bundle
	cp build/manifest.json baseline.json

# qplan sees what changed by content, options included, so Make's time stamps have nothing to add.
bundle:
	qplan compile $(MODEL) --target $(TARGET) $(OPTIONS) -o build
