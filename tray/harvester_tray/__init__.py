"""The tray icon: one view model, and a back end for each kind of desktop."""
