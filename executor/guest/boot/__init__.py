"""All that runs with privilege, from nsjail's start of the template to the end of the seal."""
