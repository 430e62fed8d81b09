"""The method families. Each is an extension, and mounts as a third party's would."""
