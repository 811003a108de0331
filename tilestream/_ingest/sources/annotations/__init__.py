"""Sources that have objects: COCO, VOC, YOLO and tables of boxes."""
