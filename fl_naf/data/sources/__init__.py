"""Where bytes come from: files, folders, archives, downloads and the built-in corpus."""
